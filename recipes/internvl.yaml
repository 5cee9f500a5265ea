# yaml-language-server: $schema=schema.json
# InternVL's published tuning data: make internvl DATA=playground
#
# DATA/opensource/*.jsonl    from OpenGVLab/InternVL-Chat-V1-2-SFT-Data
# DATA/data/                 its archives of images, unpacked
#
# In InternVL's own list of datasets, `annotation`, `root` and `repeat_time` are `files`, `media_root`
# and `weight`. For MindSpeed-MM's trainer, see mindspeed-internvl.yaml.
output: ${OUT:-../out/internvl}
model: ${MODEL:-OpenGVLab/InternVL3-8B-hf}
max_tiles: 12
total_tiles: 24 # so that a sample of many images still fits
store: compact # 13 decoded tiles take 7.8 MB
seq_len: 8192
overlong: exchanges

datasets:
  sharegpt4v-captions:
    files: ${DATA}/opensource/sharegpt4v_instruct_gpt4-vision_cap100k.jsonl
    media_root: ${DATA}/data
  sharegpt4v-mix:
    files: ${DATA}/opensource/sharegpt4v_mix665k_cap23k_coco-ap9k_lcs3k_sam9k_div2k.jsonl
    media_root: ${DATA}/data
  llava-zh:
    files: ${DATA}/opensource/llava_instruct_150k_zh.jsonl
    media_root: ${DATA}/data/coco
  dvqa:
    files: ${DATA}/opensource/dvqa_train_200k.jsonl
    media_root: ${DATA}/data/dvqa
  chartqa:
    files: ${DATA}/opensource/chartqa_train_18k.jsonl
    media_root: ${DATA}/data/chartqa
  ai2d:
    files: ${DATA}/opensource/ai2d_train_12k.jsonl
    media_root: ${DATA}/data/ai2d
  docvqa:
    files: ${DATA}/opensource/docvqa_train_10k.jsonl
    media_root: ${DATA}/data/docvqa
  geoqa:
    files: ${DATA}/opensource/geoqa+.jsonl
    media_root: ${DATA}/data/geoqa+
  synthdog:
    files: ${DATA}/opensource/synthdog_en.jsonl
    media_root: ${DATA}/data/synthdog-en
