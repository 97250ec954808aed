# @package _global_.data
validation_path: null  # a file, folder or glob; null holds out validation_share
validation_share: 0.02
cache_dir: null  # null: $PROTEUS_MONE_CACHE, or proteus-mone in the user's cache folder
