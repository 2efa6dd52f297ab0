"""Loading the pretrained source models of a new model. This code is not bundled into checkpoints."""
