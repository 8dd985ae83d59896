# make test-kubeflow on kind, with Kubeflow as its makers release it.
name: kubeflow
on:
  workflow_dispatch:
  schedule:
    - cron: "0 3 * * 1"
  pull_request:
    paths: [components/**, pipelines/**, manifests/**, src/kfp_finetune/client/**, tests/kubeflow/**]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        kfp: [2.15.0, 2.16.1, 2.17.0]
    env:
      KFP: ${{ matrix.kfp }}
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      KFP_FINETUNE_TEST_HOST: http://127.0.0.1:8080
      KFP_FINETUNE_TEST_API_HOST: http://127.0.0.1:8888
      KFP_FINETUNE_TEST_IMAGE: kfp-finetune:test
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for the images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: helm/kind-action@v1
        with:
          cluster_name: kind
      - name: Install Kubeflow
        run: |
          install() { kubectl apply --server-side --force-conflicts -k "github.com/kubeflow/$1"; }
          available() { kubectl wait --for=condition=Available --timeout=15m deployment --all -n "$1"; }
          install "pipelines/manifests/kustomize/cluster-scoped-resources?ref=$KFP&timeout=5m"
          kubectl wait --for=condition=Established --timeout=2m crd --all
          install "pipelines/manifests/kustomize/env/platform-agnostic?ref=$KFP&timeout=5m"
          install "trainer/manifests/overlays/manager?ref=v2.3.0"
          install "trainer/manifests/overlays/standalone?ref=v1.9.4"
          # Last, because Katib looks for the kinds of its trials when it starts.
          install "katib/manifests/v1beta1/installs/katib-standalone?ref=v0.19.0"
          available kubeflow-system
          available kubeflow
      - name: Build and load our image
        run: |
          docker build --file images/Dockerfile --tag "$KFP_FINETUNE_TEST_IMAGE" .
          kind load docker-image "$KFP_FINETUNE_TEST_IMAGE"
      - name: Test
        run: |
          kubectl port-forward -n kubeflow svc/ml-pipeline-ui 8080:80 >/dev/null &
          kubectl port-forward -n kubeflow svc/ml-pipeline 8888:8888 >/dev/null &
          KFP_FINETUNE_TEST_KUBECONFIG=$HOME/.kube/config make test-kubeflow
      - if: failure()
        run: kubectl get pods,events --all-namespaces
