"""Evaluate a codebook on IMAGES, and publish it privately: python push_codebook.py DIRECTORY USER/NAME IMAGES"""

import sys
import tempfile

from pixelvl.codebooks.report import save_report
from pixelvl.hub import push_to_hub

if __name__ == "__main__":
    directory, repo_id, images = sys.argv[1:]
    with tempfile.TemporaryDirectory() as report_directory:
        save_report(directory, images, report_directory)
        print(push_to_hub(directory, repo_id, results=[report_directory]).commit)
