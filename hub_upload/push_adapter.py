"""Publish an adapter privately: python push_adapter.py DIRECTORY USER/NAME [BASE_REPO]

An adapter's base must be on the Hub. A local base is first pushed to BASE_REPO if that is given. Otherwise the adapter
is merged into it.
"""

import os
import sys

from pixelvl.adapter_files import adapter_base
from pixelvl.hub import push_to_hub

directory, repo_id, *base_repo = sys.argv[1:]
base = adapter_base(directory) or ""
if not os.path.isdir(base):
    result = push_to_hub(directory, repo_id)
elif base_repo:
    result = push_to_hub(directory, repo_id, base=push_to_hub(base, base_repo[0]).repo_id)
else:
    result = push_to_hub(directory, repo_id, merge=True)
print(result.commit)
