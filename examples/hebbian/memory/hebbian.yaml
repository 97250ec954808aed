kind: hebbian.Hebbian
key_width: 32  # a key that no section declares goes to the class
