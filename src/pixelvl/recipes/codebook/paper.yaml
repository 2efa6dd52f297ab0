# The UVU paper's codebook. It takes a million images, and about 700 GB of disk for the first batch.
size: 200_000
max_images: 1_000_000
first_batch: 200_000_000
sample_size: 20_000_000
cache_size: 100_000_000
tail_threshold: 50
rounds: 50
tolerance: 1.0e-4
