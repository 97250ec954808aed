strategy: ddp
devices: auto  # every GPU of the node
