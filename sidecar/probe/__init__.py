"""The CUDA and NCCL probe."""
