_target_: spirals.MLP
width: ${extra.width}
num_classes: auto
