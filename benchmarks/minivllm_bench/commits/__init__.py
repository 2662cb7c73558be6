"""Other commits of the user's repository, checked out and built so that they can be measured."""
