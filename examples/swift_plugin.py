"""An ms-swift plugin that offers the folder $SHARDS as the dataset `shards`.

    SHARDS=out/shards swift sft --external_plugins examples/swift_plugin.py \\
        --model Qwen/Qwen2.5-VL-3B-Instruct --use_hf true --template mmprep --dataset shards

Add `--val_dataset shards-validation` if the folder holds samples out.
"""

import os

from mmprep.trainers.swift import register

register("shards", os.environ["SHARDS"])
