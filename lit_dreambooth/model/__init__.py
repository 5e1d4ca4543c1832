"""The network and the base's frozen parts: how they are loaded, sampled from and saved."""
