# yaml-language-server: $schema=schema.json
# VILA's interleaved pre-training: make vila DATA=playground/data
#
# DATA/mmc4-core/pkl-core/*.pkl       pages with their images, as VILA's data_prepare/ writes them
# DATA/coyo-700m/pkl02-split/*.pkl    captioned images, likewise
# DATA/ShareGPT4V/share-captioner_coco_lcs_sam_1246k_1107.json, with its images in ShareGPT4V/data/
output: ${OUT:-../out/vila}
model: ${MODEL:-Qwen/Qwen2.5-7B-Instruct} # only the tokenizer is read
preset: vila
store: compact # a decoded tile takes 0.6 MB
allow_pickle: true
seq_len: 8192
align: 16 # for zigzag attention over up to 8 ranks
overlong: split # a long page goes on in another pack

datasets:
  mmc4:
    files: ${DATA}/mmc4-core/pkl-core
    page_images: 6
    max_tiles: 6
  coyo:
    files: ${DATA}/coyo-700m/pkl02-split
    image_mode: stretch # VILA does not tile these
  sharegpt4v:
    files: ${DATA}/ShareGPT4V/share-captioner_coco_lcs_sam_1246k_1107.json
    media_root: ${DATA}/ShareGPT4V/data
