# yaml-language-server: $schema=schema.json
# InternVL as MindSpeed-MM tunes it: make mindspeed-internvl DATA=dataset/playground
#
# DATA/opensource/ai2d_train_12k.jsonl    from OpenGVLab/InternVL-Chat-V1-2-SFT-Data
# DATA/data/ai2d/                         its archive of images, unpacked
#
# In MindSpeed-MM's data.json, `data_path`, `data_folder` and `repeat_time` are `files`, `media_root`
# and `weight`. Its example for InternVL3.5 also needs `min_frames: 8` and `max_frames: 32`.
output: ${OUT:-../out/mindspeed-internvl}
model: ${MODEL:-OpenGVLab/InternVL3-8B-hf} # only the tokenizer is read
preset: mindspeed-internvl
store: compact # 13 decoded tiles take 7.8 MB
seq_len: 4096
overlong: exchanges

datasets:
  ai2d:
    files: ${DATA}/opensource/ai2d_train_12k.jsonl
    media_root: ${DATA}/data/ai2d
