"""What the BOINC source and the doctor agree on."""

# How the BOINC source's `detail` begins when tasks wait for a GPU that the client lacks.
BOINC_LACKS_GPU = "BOINC cannot find"
