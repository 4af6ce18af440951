"""From records to the cause of a failure, the holders of memory and the cure; and the checks of `doctor`."""
