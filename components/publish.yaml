# PIPELINE DEFINITION
# Name: publish
# Description: Make an accepted model the current version, and delete what old runs have left.
# Inputs:
#    annotations: str [Default: '']
#    cpu: str [Default: '']
#    deadline_hours: float [Default: 72.0]
#    env: str [Default: '']
#    extra_resources: str [Default: '']
#    fs_group: str [Default: 'auto']
#    gpu_resource: str [Default: 'nvidia.com/gpu']
#    gpus_per_node: str [Default: 'auto']
#    image: str [Default: '']
#    image_pull_secrets: str [Default: '']
#    job_kind: str [Default: 'auto']
#    keep_versions: int [Default: 5.0]
#    labels: str [Default: '']
#    launcher: str [Default: 'torchrun']
#    max_restarts: int [Default: 3.0]
#    memory: str [Default: '']
#    node_selector: str [Default: '']
#    num_nodes: int [Default: 1.0]
#    orphan_minutes: float [Default: 10.0]
#    pod_patch: str [Default: '']
#    priority_class: str [Default: '']
#    procs_per_node: str [Default: 'auto']
#    publish: bool [Default: True]
#    publish_public: bool [Default: False]
#    publish_to: str [Default: '']
#    pvc_name: str [Default: 'kfp-finetune']
#    queue: str [Default: '']
#    registry: str [Default: '']
#    report: str
#    run_id: str [Default: '']
#    run_settings: str [Default: '']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
#    service_account: str [Default: '']
#    shm_size: str [Default: '8Gi']
#    stall_minutes: float [Default: 30.0]
#    start_minutes: float [Default: 60.0]
#    stop_seconds: int [Default: 120.0]
#    tolerations: str [Default: '']
#    training_runtime: str [Default: 'kfp-finetune']
# Outputs:
#    model: str
#    model_artifact: system.Model
#    report: str
#    status: str
components:
  comp-publish:
    executorLabel: exec-publish
    inputDefinitions:
      parameters:
        annotations:
          defaultValue: ''
          description: For the job and its pods. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        cpu:
          defaultValue: ''
          description: CPUs that each pod requests, such as 8 or 500m.
          isOptional: true
          parameterType: STRING
        deadline_hours:
          defaultValue: 72.0
          description: End the job after this long. The next run resumes it.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        env:
          defaultValue: ''
          description: Environment variables, such as NCCL_DEBUG=INFO. As name=value
            with commas between, or as JSON.
          isOptional: true
          parameterType: STRING
        extra_resources:
          defaultValue: ''
          description: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value
            with commas between, or as JSON.
          isOptional: true
          parameterType: STRING
        fs_group:
          defaultValue: auto
          description: 'The group that owns the volume. auto: as in the step.'
          isOptional: true
          parameterType: STRING
        gpu_resource:
          defaultValue: nvidia.com/gpu
          description: The resource name of a GPU.
          isOptional: true
          parameterType: STRING
        gpus_per_node:
          defaultValue: auto
          description: 'GPUs for each pod. auto: none on a cluster; elsewhere, those
            that are found.'
          isOptional: true
          parameterType: STRING
        image:
          defaultValue: ''
          description: 'The job''s image. Empty: that of the step itself.'
          isOptional: true
          parameterType: STRING
        image_pull_secrets:
          defaultValue: ''
          description: 'Secrets to pull the image with. Empty: those of the step.'
          isOptional: true
          parameterType: STRING
        job_kind:
          defaultValue: auto
          description: 'What runs the processes. job is an Indexed Job, which needs
            no operator; local is the step''s own pod or machine. auto: the first
            that the cluster can run. One of: auto, trainjob, pytorchjob, mpijob,
            job, local.'
          isOptional: true
          parameterType: STRING
        keep_versions:
          defaultValue: 5.0
          description: 'Newest versions to keep, beside the current and the served
            ones. 0: delete nothing from the store.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        labels:
          defaultValue: ''
          description: For the job and its pods. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        launcher:
          defaultValue: torchrun
          description: 'What starts the processes. The training is the same. One of:
            torchrun, accelerate, mpirun, deepspeed.'
          isOptional: true
          parameterType: STRING
        max_restarts:
          defaultValue: 3.0
          description: Restarts after a lost pod or a stall. Never after bad input.
          isOptional: true
          parameterType: NUMBER_INTEGER
        memory:
          defaultValue: ''
          description: Memory of each pod, such as 64Gi.
          isOptional: true
          parameterType: STRING
        node_selector:
          defaultValue: ''
          description: Labels that a node must have. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        num_nodes:
          defaultValue: 1.0
          description: Pods that train together.
          isOptional: true
          parameterType: NUMBER_INTEGER
        orphan_minutes:
          defaultValue: 10.0
          description: A job that no step has followed for so long saves and stops
            by itself.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        pod_patch:
          defaultValue: ''
          description: JSON or YAML merged into the pod template, for anything else.
            List items merge by name; the container is named node.
          isOptional: true
          parameterType: STRING
        priority_class:
          defaultValue: ''
          description: The pods' PriorityClass.
          isOptional: true
          parameterType: STRING
        procs_per_node:
          defaultValue: auto
          description: 'Processes in each pod. auto: one a GPU, or one.'
          isOptional: true
          parameterType: STRING
        publish:
          defaultValue: true
          description: 'Make an accepted model the current version: true or false.'
          isOptional: true
          parameterType: BOOLEAN
        publish_public:
          defaultValue: false
          description: 'Make a new Hub repository public, and allow one that is: true
            or false.'
          isOptional: true
          parameterType: BOOLEAN
        publish_to:
          defaultValue: ''
          description: Also copy each version to s3://bucket/prefix, hf://org/name
            or oci://registry/repository.
          isOptional: true
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        queue:
          defaultValue: ''
          description: A Kueue LocalQueue, which admits all the pods together.
          isOptional: true
          parameterType: STRING
        registry:
          defaultValue: ''
          description: The URL of a Kubeflow Model Registry, to register each version
            in.
          isOptional: true
          parameterType: STRING
        report:
          description: The output of report, which was given a gate.
          parameterType: STRING
        run_id:
          defaultValue: ''
          description: 'What labels this run''s jobs. Empty: the id of the KFP run.'
          isOptional: true
          parameterType: STRING
        run_settings:
          defaultValue: ''
          description: The output of check_settings. It sets each input that is left
            at its default.
          isOptional: true
          parameterType: STRING
        s3_endpoint:
          defaultValue: ''
          description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
            or else AWS.'
          isOptional: true
          parameterType: STRING
        s3_region:
          defaultValue: ''
          description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
          isOptional: true
          parameterType: STRING
        service_account:
          defaultValue: ''
          description: 'The pods'' ServiceAccount. It needs no rights in Kubernetes.
            Empty: the step''s, without its token, if only its role reaches the store''s
            bucket.'
          isOptional: true
          parameterType: STRING
        shm_size:
          defaultValue: 8Gi
          description: Size of /dev/shm, through which a node's GPUs talk.
          isOptional: true
          parameterType: STRING
        stall_minutes:
          defaultValue: 30.0
          description: Restart a job, or fail a step, whose work makes no progress
            for so long.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        start_minutes:
          defaultValue: 60.0
          description: Give up on pods that have not started by then, apart from time
            in a queue.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        stop_seconds:
          defaultValue: 120.0
          description: Time that a job gets to save before it is killed.
          isOptional: true
          parameterType: NUMBER_INTEGER
        tolerations:
          defaultValue: ''
          description: Kubernetes tolerations, as a JSON or YAML list.
          isOptional: true
          parameterType: STRING
        training_runtime:
          defaultValue: kfp-finetune
          description: The TrainingRuntime of a TrainJob.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        model_artifact:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: A reference to the accepted model. Its location is empty after
            a rejection.
      parameters:
        model:
          description: The folder of the current version. Empty after a rejection,
            or if none is made.
          parameterType: STRING
        report:
          description: The report with the version in it, for deliver.
          parameterType: STRING
        status:
          description: succeeded, kept, rejected or unchanged.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-publish:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - publish
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import publish

          '
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: publish
root:
  dag:
    outputs:
      artifacts:
        model_artifact:
          artifactSelectors:
          - outputArtifactKey: model_artifact
            producerSubtask: publish
      parameters:
        model:
          valueFromParameter:
            outputParameterKey: model
            producerSubtask: publish
        report:
          valueFromParameter:
            outputParameterKey: report
            producerSubtask: publish
        status:
          valueFromParameter:
            outputParameterKey: status
            producerSubtask: publish
    tasks:
      publish:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-publish
        inputs:
          parameters:
            annotations:
              componentInputParameter: annotations
            cpu:
              componentInputParameter: cpu
            deadline_hours:
              componentInputParameter: deadline_hours
            env:
              componentInputParameter: env
            extra_resources:
              componentInputParameter: extra_resources
            fs_group:
              componentInputParameter: fs_group
            gpu_resource:
              componentInputParameter: gpu_resource
            gpus_per_node:
              componentInputParameter: gpus_per_node
            image:
              componentInputParameter: image
            image_pull_secrets:
              componentInputParameter: image_pull_secrets
            job_kind:
              componentInputParameter: job_kind
            keep_versions:
              componentInputParameter: keep_versions
            labels:
              componentInputParameter: labels
            launcher:
              componentInputParameter: launcher
            max_restarts:
              componentInputParameter: max_restarts
            memory:
              componentInputParameter: memory
            node_selector:
              componentInputParameter: node_selector
            num_nodes:
              componentInputParameter: num_nodes
            orphan_minutes:
              componentInputParameter: orphan_minutes
            pod_patch:
              componentInputParameter: pod_patch
            priority_class:
              componentInputParameter: priority_class
            procs_per_node:
              componentInputParameter: procs_per_node
            publish:
              componentInputParameter: publish
            publish_public:
              componentInputParameter: publish_public
            publish_to:
              componentInputParameter: publish_to
            pvc_name:
              componentInputParameter: pvc_name
            queue:
              componentInputParameter: queue
            registry:
              componentInputParameter: registry
            report:
              componentInputParameter: report
            run_id:
              componentInputParameter: run_id
            run_settings:
              componentInputParameter: run_settings
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            service_account:
              componentInputParameter: service_account
            shm_size:
              componentInputParameter: shm_size
            stall_minutes:
              componentInputParameter: stall_minutes
            start_minutes:
              componentInputParameter: start_minutes
            stop_seconds:
              componentInputParameter: stop_seconds
            tolerations:
              componentInputParameter: tolerations
            training_runtime:
              componentInputParameter: training_runtime
        taskInfo:
          name: publish
  inputDefinitions:
    parameters:
      annotations:
        defaultValue: ''
        description: For the job and its pods. As name=value with commas between,
          or as JSON.
        isOptional: true
        parameterType: STRING
      cpu:
        defaultValue: ''
        description: CPUs that each pod requests, such as 8 or 500m.
        isOptional: true
        parameterType: STRING
      deadline_hours:
        defaultValue: 72.0
        description: End the job after this long. The next run resumes it.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      env:
        defaultValue: ''
        description: Environment variables, such as NCCL_DEBUG=INFO. As name=value
          with commas between, or as JSON.
        isOptional: true
        parameterType: STRING
      extra_resources:
        defaultValue: ''
        description: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value
          with commas between, or as JSON.
        isOptional: true
        parameterType: STRING
      fs_group:
        defaultValue: auto
        description: 'The group that owns the volume. auto: as in the step.'
        isOptional: true
        parameterType: STRING
      gpu_resource:
        defaultValue: nvidia.com/gpu
        description: The resource name of a GPU.
        isOptional: true
        parameterType: STRING
      gpus_per_node:
        defaultValue: auto
        description: 'GPUs for each pod. auto: none on a cluster; elsewhere, those
          that are found.'
        isOptional: true
        parameterType: STRING
      image:
        defaultValue: ''
        description: 'The job''s image. Empty: that of the step itself.'
        isOptional: true
        parameterType: STRING
      image_pull_secrets:
        defaultValue: ''
        description: 'Secrets to pull the image with. Empty: those of the step.'
        isOptional: true
        parameterType: STRING
      job_kind:
        defaultValue: auto
        description: 'What runs the processes. job is an Indexed Job, which needs
          no operator; local is the step''s own pod or machine. auto: the first that
          the cluster can run. One of: auto, trainjob, pytorchjob, mpijob, job, local.'
        isOptional: true
        parameterType: STRING
      keep_versions:
        defaultValue: 5.0
        description: 'Newest versions to keep, beside the current and the served ones.
          0: delete nothing from the store.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      labels:
        defaultValue: ''
        description: For the job and its pods. As name=value with commas between,
          or as JSON.
        isOptional: true
        parameterType: STRING
      launcher:
        defaultValue: torchrun
        description: 'What starts the processes. The training is the same. One of:
          torchrun, accelerate, mpirun, deepspeed.'
        isOptional: true
        parameterType: STRING
      max_restarts:
        defaultValue: 3.0
        description: Restarts after a lost pod or a stall. Never after bad input.
        isOptional: true
        parameterType: NUMBER_INTEGER
      memory:
        defaultValue: ''
        description: Memory of each pod, such as 64Gi.
        isOptional: true
        parameterType: STRING
      node_selector:
        defaultValue: ''
        description: Labels that a node must have. As name=value with commas between,
          or as JSON.
        isOptional: true
        parameterType: STRING
      num_nodes:
        defaultValue: 1.0
        description: Pods that train together.
        isOptional: true
        parameterType: NUMBER_INTEGER
      orphan_minutes:
        defaultValue: 10.0
        description: A job that no step has followed for so long saves and stops by
          itself.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      pod_patch:
        defaultValue: ''
        description: JSON or YAML merged into the pod template, for anything else.
          List items merge by name; the container is named node.
        isOptional: true
        parameterType: STRING
      priority_class:
        defaultValue: ''
        description: The pods' PriorityClass.
        isOptional: true
        parameterType: STRING
      procs_per_node:
        defaultValue: auto
        description: 'Processes in each pod. auto: one a GPU, or one.'
        isOptional: true
        parameterType: STRING
      publish:
        defaultValue: true
        description: 'Make an accepted model the current version: true or false.'
        isOptional: true
        parameterType: BOOLEAN
      publish_public:
        defaultValue: false
        description: 'Make a new Hub repository public, and allow one that is: true
          or false.'
        isOptional: true
        parameterType: BOOLEAN
      publish_to:
        defaultValue: ''
        description: Also copy each version to s3://bucket/prefix, hf://org/name or
          oci://registry/repository.
        isOptional: true
        parameterType: STRING
      pvc_name:
        defaultValue: kfp-finetune
        description: The PersistentVolumeClaim that holds the store.
        isOptional: true
        parameterType: STRING
      queue:
        defaultValue: ''
        description: A Kueue LocalQueue, which admits all the pods together.
        isOptional: true
        parameterType: STRING
      registry:
        defaultValue: ''
        description: The URL of a Kubeflow Model Registry, to register each version
          in.
        isOptional: true
        parameterType: STRING
      report:
        description: The output of report, which was given a gate.
        parameterType: STRING
      run_id:
        defaultValue: ''
        description: 'What labels this run''s jobs. Empty: the id of the KFP run.'
        isOptional: true
        parameterType: STRING
      run_settings:
        defaultValue: ''
        description: The output of check_settings. It sets each input that is left
          at its default.
        isOptional: true
        parameterType: STRING
      s3_endpoint:
        defaultValue: ''
        description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
          or else AWS.'
        isOptional: true
        parameterType: STRING
      s3_region:
        defaultValue: ''
        description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
        isOptional: true
        parameterType: STRING
      service_account:
        defaultValue: ''
        description: 'The pods'' ServiceAccount. It needs no rights in Kubernetes.
          Empty: the step''s, without its token, if only its role reaches the store''s
          bucket.'
        isOptional: true
        parameterType: STRING
      shm_size:
        defaultValue: 8Gi
        description: Size of /dev/shm, through which a node's GPUs talk.
        isOptional: true
        parameterType: STRING
      stall_minutes:
        defaultValue: 30.0
        description: Restart a job, or fail a step, whose work makes no progress for
          so long.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      start_minutes:
        defaultValue: 60.0
        description: Give up on pods that have not started by then, apart from time
          in a queue.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      stop_seconds:
        defaultValue: 120.0
        description: Time that a job gets to save before it is killed.
        isOptional: true
        parameterType: NUMBER_INTEGER
      tolerations:
        defaultValue: ''
        description: Kubernetes tolerations, as a JSON or YAML list.
        isOptional: true
        parameterType: STRING
      training_runtime:
        defaultValue: kfp-finetune
        description: The TrainingRuntime of a TrainJob.
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    artifacts:
      model_artifact:
        artifactType:
          schemaTitle: system.Model
          schemaVersion: 0.0.1
        description: A reference to the accepted model. Its location is empty after
          a rejection.
    parameters:
      model:
        description: The folder of the current version. Empty after a rejection, or
          if none is made.
        parameterType: STRING
      report:
        description: The report with the version in it, for deliver.
        parameterType: STRING
      status:
        description: succeeded, kept, rejected or unchanged.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
