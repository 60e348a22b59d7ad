"""How the state is stored: slots, master weights, quantization and sharding."""
