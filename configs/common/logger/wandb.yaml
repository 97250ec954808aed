name: wandb
project: proteus-mone
entity: null
mode: auto  # online, offline, or auto: online if there is a key
