"""Dataset readers, the split into tasks, and batched augmentation."""
