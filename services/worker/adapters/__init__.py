"""LoRA adapters: where they apply, PEFT's files, their arrays on the host and on the device, and their names."""
