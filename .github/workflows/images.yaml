# Publishes ghcr.io/OWNER/kfp-finetune:VERSION and :VERSION-cuda for every tag vVERSION.
name: images
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
  packages: write
jobs:
  publish:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        include:
          - { file: images/Dockerfile, suffix: "" }
          - { file: images/cuda.Dockerfile, suffix: -cuda }
    env:
      FILE: ${{ matrix.file }}
      SUFFIX: ${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v4
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Build, try and push
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/kfp-finetune:${GITHUB_REF_NAME#v}$SUFFIX"
          docker build --file "$FILE" --tag "$image" .
          docker run --rm "$image" python3 -c "import kfp_finetune.worker.train"
          docker push "$image"
