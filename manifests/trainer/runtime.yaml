# Trainer's stock runtime restarts single pods, but all ranks must meet anew after a failure, and
# bad input must not be tried again. This one leaves restarts to the step.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: kfp-finetune
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              template:
                metadata:
                  labels:
                    sidecar.istio.io/inject: "false"
                spec:
                  restartPolicy: Never
                  # Ten more than stop_seconds; before Trainer 2.3 a TrainJob cannot set it.
                  terminationGracePeriodSeconds: 130
                  # No TrainJob can set this. One with a service_account mounts its token itself.
                  automountServiceAccountToken: false
                  containers:
                    - name: node
                      image: set-by-every-trainjob
                      # This leaves what a user's image needs to run as root. From Trainer 2.2 on,
                      # a TrainJob that does not run as root drops every capability.
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities:
                          drop: [FSETID, MKNOD, NET_RAW, SETFCAP, SETPCAP]
