# @package _global_
# The paper's own recipes. The keys that are not here have the paper's values as their defaults.
scale: paper

proteus:
  train: [trainer=ddp]
  eval: [trainer=ddp]
  interference: [size=125m, trainer.max_steps=2000, data.keys=8192, data.values=1024,
                 data.questions=64, model.start_as_lookup=true, model.tie_word_embeddings=true]
  # Two layers and a vocabulary of 8,192, as in zoology.
  capacity: [size=tiny, recipe=mqar, model.hidden_size=256, model.num_heads=2,
             model.intermediate_size=512, tokenizer.vocab_size=8192, data.keys=4096,
             data.values=4095, data.context=1024, "data.loads=[16,64,256,448]", data.questions=64,
             data.batch_size=64, data.micro_batch_size=64, trainer.max_steps=4000]
