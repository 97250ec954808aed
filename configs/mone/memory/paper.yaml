kind: paper
