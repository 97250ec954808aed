name: bytes
