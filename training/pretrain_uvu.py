"""Pre-train on images or conversations: python training/pretrain_uvu.py MODEL DATA OUT"""

import sys

from pixelvl.training import train

if __name__ == "__main__":
    model, data, output_directory = sys.argv[1:]
    print(train("uvu-pretrain", model=model, data=data, output_dir=output_directory, num_train_epochs=2))
