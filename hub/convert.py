"""Turn a refiner or estimator checkpoint of the paper's authors into a head's folder."""

import argparse

from sitta_sdk.heads.convert import convert_checkpoint

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("folder")
    options = parser.parse_args()
    convert_checkpoint(options.checkpoint).save_pretrained(options.folder)
