"""The release of torch whose faults and operators the tests know in full."""

import torch

IS_THE_TESTED_RELEASE = torch.__version__.startswith("2.13.")
