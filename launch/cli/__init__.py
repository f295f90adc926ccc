"""What the commands share: flags, the pipeline's stages and the terminal."""
