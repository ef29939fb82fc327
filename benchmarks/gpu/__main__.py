import argparse
import os
import sys

from benchmarks.gpu.runner import run

parser = argparse.ArgumentParser(prog="make gpu", description="Checks a GPU against the CPU, and times embedding.")
parser.add_argument("--device", default="cuda", help="such as cuda:1. With cpu, the CPU stands in for a GPU")
parser.add_argument("--pairs", type=int, default=8_192, help="how many to time")
options = parser.parse_args()
os.environ["HF_HUB_OFFLINE"] = "1"
sys.exit(run(options.device, options.pairs))
