"""Publish a checkpoint, privately and with a tag: python push_model.py DIRECTORY USER/NAME TAG [EVAL_DIRECTORY...]"""

import sys

from pixelvl.hub import push_to_hub

directory, repo_id, tag, *results = sys.argv[1:]
print(push_to_hub(directory, repo_id, tag=tag, results=results).commit)
