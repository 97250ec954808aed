kind: slots
layers: [10]
overlap: 8  # so that a segment's first tokens know the words before them
read_while_writing: false
