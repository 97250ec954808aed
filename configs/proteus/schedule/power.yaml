name: power
