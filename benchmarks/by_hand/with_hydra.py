"""Hydra multirun. Arguments: -m +precision=... +seed=... +steps=... and a launcher."""

import hydra
from bare import train


@hydra.main(version_base=None)
def main(config):
    train(**config)


if __name__ == "__main__":
    main()
