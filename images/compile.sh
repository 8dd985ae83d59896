# Compile every module that has no current bytecode, the standard library included: base images come
# without it, and the image's user cannot write it, so each process would compile them again.
# compileall reports failure because a few files are written for other versions of Python.
library=$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
python -m compileall -qq -j 0 -x '/tests?/' "$library" || true
