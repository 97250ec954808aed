# `report` takes a folder, and no keys.
