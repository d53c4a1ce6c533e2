name: fsdp1
