# @package _global_
# The paper's recipe, which is what `mone train` does by default. It changes no key.
