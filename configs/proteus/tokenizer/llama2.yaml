name: meta-llama/Llama-2-7b-hf  # gated: accept its licence and run `hf auth login`
