defaults:
  - /shared/text
  - _self_

_target_: common.data.fineweb.FineWeb
path: HuggingFaceFW/fineweb  # or a folder with its layout
subset: null  # sample-10BT, sample-350BT or a dump's name; null: sample-100BT
revision: 9bb295ddab0e05d785b879661af7260fed5140fc  # v1.4.0
validation_share: 0.002
