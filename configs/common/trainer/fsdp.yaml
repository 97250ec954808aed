strategy: fsdp  # each device holds a shard of the weights, gradients and moments
devices: auto  # every GPU of the node
