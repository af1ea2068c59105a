"""The Wasserstein GAN."""
