"""`backbone=tiny`: a small Qwen2 that is built and pretrained locally."""
