"""Detection of look-ahead bias by perturbing future inputs."""
