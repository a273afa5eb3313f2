"""Training: reduction, compression and tuning. These numerics use no files and no cluster."""
