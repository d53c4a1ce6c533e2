name: fairscale
