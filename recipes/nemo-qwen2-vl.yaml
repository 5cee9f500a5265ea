# yaml-language-server: $schema=schema.json
# Qwen2-VL as NeMo tunes it: make nemo-qwen2-vl DATA=dataset
#
# DATA/*.json     records with `messages`, and the lists `images` and `videos`
# DATA/images/    NeMo's --image_folder
# DATA/videos/    NeMo's --video_folder
#
# With MODEL=Qwen/Qwen2.5-VL-7B-Instruct, positions follow a video's clock and batches have
# `second_per_grid_ts`, as with NeMo's model version qwen25-vl.
output: ${OUT:-../out/nemo-qwen2-vl}
model: ${MODEL:-Qwen/Qwen2-VL-2B-Instruct} # only the tokenizer and the configuration are read
preset: nemo-qwen2-vl
targets: original # NeMo also trains on the newline after an answer
seq_len: 4096
overlong: exchanges

datasets:
  conversations:
    files: ${DATA}/*.json
    media_root: ["${DATA}/images", "${DATA}/videos"]
