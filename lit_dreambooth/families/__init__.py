"""What differs between kinds of model: the contract, its parts, and one file for each family."""
