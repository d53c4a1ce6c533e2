name: ddp
