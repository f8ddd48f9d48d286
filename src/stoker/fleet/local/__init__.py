"""The default deployer: supervised processes on this machine."""
