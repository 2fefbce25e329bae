"""Selection of the number of clusters, and comparison of models and partitions."""
