"""Found as `tensorflow` by the child processes of a script under `cloudbundle run`."""

from cloudbundle.train.stand_in import take_over_import

if __name__ == "tensorflow":
    take_over_import()
