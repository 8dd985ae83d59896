# PIPELINE DEFINITION
# Name: evaluate
# Description: Compare a tuned model with its base on the held-out rows.
# Inputs:
#    activation_checkpointing: str [Default: 'auto']
#    annotations: str [Default: '']
#    backend: str [Default: 'auto']
#    compile: bool [Default: True]
#    cpu: str [Default: '']
#    cpu_offload: str [Default: 'auto']
#    data: str
#    deadline_hours: float [Default: 72.0]
#    device_memory: str [Default: 'auto']
#    dtype: str [Default: 'auto']
#    env: str [Default: '']
#    extra_resources: str [Default: '']
#    fs_group: str [Default: 'auto']
#    generate_samples: int [Default: -1.0]
#    generate_tokens: int [Default: 100000.0]
#    gpu_resource: str [Default: 'nvidia.com/gpu']
#    gpus_per_node: str [Default: 'auto']
#    image: str [Default: '']
#    image_pull_secrets: str [Default: '']
#    job_kind: str [Default: 'auto']
#    labels: str [Default: '']
#    launcher: str [Default: 'torchrun']
#    max_new_tokens: str [Default: 'auto']
#    max_restarts: int [Default: 3.0]
#    memory: str [Default: '']
#    micro_batch_tokens: str [Default: 'auto']
#    model: str
#    node_selector: str [Default: '']
#    num_nodes: int [Default: 1.0]
#    orphan_minutes: float [Default: 10.0]
#    parallelism: str [Default: 'auto']
#    pod_patch: str [Default: '']
#    priority_class: str [Default: '']
#    procs_per_node: str [Default: 'auto']
#    pvc_name: str [Default: 'kfp-finetune']
#    queue: str [Default: '']
#    run_id: str [Default: '']
#    run_settings: str [Default: '']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
#    service_account: str [Default: '']
#    shm_size: str [Default: '8Gi']
#    stall_minutes: float [Default: 30.0]
#    start_minutes: float [Default: 60.0]
#    stop_seconds: int [Default: 120.0]
#    teacher: str [Default: '']
#    teacher_top_k: int [Default: 64.0]
#    tolerations: str [Default: '']
#    training_runtime: str [Default: 'kfp-finetune']
#    trust_remote_code: bool [Default: False]
#    tuned_model: str [Default: '']
#    tuned_model_artifact: system.Model
# Outputs:
#    evaluation: str
#    metrics: system.Metrics
components:
  comp-evaluate:
    executorLabel: exec-evaluate
    inputDefinitions:
      artifacts:
        tuned_model_artifact:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: 'In place of tuned_model: an artifact of your own step.'
          isOptional: true
      parameters:
        activation_checkpointing:
          defaultValue: auto
          description: 'Run each layer twice in place of keeping its activations:
            true or false. auto: if they would not fit.'
          isOptional: true
          parameterType: STRING
        annotations:
          defaultValue: ''
          description: For the job and its pods. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        backend:
          defaultValue: auto
          description: 'What builds the network. auto: torchtune if it can do so exactly.
            nemo, torchtune_recipe and script train in place of our loop; all else
            then runs as under auto. One of: auto, torchtune, transformers, nemo,
            torchtune_recipe, script.'
          isOptional: true
          parameterType: STRING
        compile:
          defaultValue: true
          description: 'On a GPU, use FlexAttention and torch.compile if they pass
            a check at the start: true or false.'
          isOptional: true
          parameterType: BOOLEAN
        cpu:
          defaultValue: ''
          description: CPUs that each pod requests, such as 8 or 500m.
          isOptional: true
          parameterType: STRING
        cpu_offload:
          defaultValue: auto
          description: 'Keep the weights and the optimiser in main memory, under fsdp:
            true or false. auto: if their shards would not fit the GPUs.'
          isOptional: true
          parameterType: STRING
        data:
          description: The output of prepare_dataset.
          parameterType: STRING
        deadline_hours:
          defaultValue: 72.0
          description: End the job after this long. The next run resumes it.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        device_memory:
          defaultValue: auto
          description: 'GB of memory for each process: its GPU''s, or its share of
            the machine''s. auto: as found, which on a cluster is only once the job
            has its GPUs.'
          isOptional: true
          parameterType: STRING
        dtype:
          defaultValue: auto
          description: 'Precision of the computation and the export. auto: bf16 on
            a GPU that has it, fp16 on an older GPU, and fp32 on a CPU. One of: auto,
            bf16, fp16, fp32.'
          isOptional: true
          parameterType: STRING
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
        generate_samples:
          defaultValue: -1.0
          description: 'Held-out rows of which both models answer every assistant
            turn. 0: none. auto or -1: all, as far as generate_tokens allows.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        generate_tokens:
          defaultValue: 100000.0
          description: The budget of generate_samples=auto, in tokens of the references.
            A turn counts as at least 32.
          isOptional: true
          parameterType: NUMBER_INTEGER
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
        max_new_tokens:
          defaultValue: auto
          description: 'Most tokens in a generated answer. auto: a quarter more than
            the longest reference, and at least 32, or 256 for grpo.'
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
        micro_batch_tokens:
          defaultValue: auto
          description: 'Most tokens computed at once. Lower it to save memory; results
            stay the same. auto: as many as fit.'
          isOptional: true
          parameterType: STRING
        model:
          description: 'The base model: the output of download_model, or any model
            location.'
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
        parallelism:
          defaultValue: auto
          description: 'ddp gives every process the whole model, hsdp every node,
            and fsdp shards it over all processes. auto: the first of these that fits.
            One of: auto, ddp, hsdp, fsdp.'
          isOptional: true
          parameterType: STRING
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
        teacher:
          defaultValue: ''
          description: The model that distill learns from, at any model location.
            It needs the same tokenizer as model.
          isOptional: true
          parameterType: STRING
        teacher_top_k:
          defaultValue: 64.0
          description: How many of the teacher's likeliest tokens are stored for each
            learned token. All others count as one.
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
        trust_remote_code:
          defaultValue: false
          description: 'Run the Python code that comes with the model: true or false.'
          isOptional: true
          parameterType: BOOLEAN
        tuned_model:
          defaultValue: ''
          description: The output of train, any model location, or the folder of a
            LoRA adapter.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
          description: Loss, perplexity and exact match of both models.
      parameters:
        evaluation:
          description: 'The folder with evaluation.json: the scores, and both models''
            answers.'
          parameterType: STRING
deploymentSpec:
  executors:
    exec-evaluate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - evaluate
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import evaluate

          '
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: evaluate
root:
  dag:
    outputs:
      artifacts:
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: evaluate
      parameters:
        evaluation:
          valueFromParameter:
            outputParameterKey: evaluation
            producerSubtask: evaluate
    tasks:
      evaluate:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-evaluate
        inputs:
          artifacts:
            tuned_model_artifact:
              componentInputArtifact: tuned_model_artifact
          parameters:
            activation_checkpointing:
              componentInputParameter: activation_checkpointing
            annotations:
              componentInputParameter: annotations
            backend:
              componentInputParameter: backend
            compile:
              componentInputParameter: compile
            cpu:
              componentInputParameter: cpu
            cpu_offload:
              componentInputParameter: cpu_offload
            data:
              componentInputParameter: data
            deadline_hours:
              componentInputParameter: deadline_hours
            device_memory:
              componentInputParameter: device_memory
            dtype:
              componentInputParameter: dtype
            env:
              componentInputParameter: env
            extra_resources:
              componentInputParameter: extra_resources
            fs_group:
              componentInputParameter: fs_group
            generate_samples:
              componentInputParameter: generate_samples
            generate_tokens:
              componentInputParameter: generate_tokens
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
            labels:
              componentInputParameter: labels
            launcher:
              componentInputParameter: launcher
            max_new_tokens:
              componentInputParameter: max_new_tokens
            max_restarts:
              componentInputParameter: max_restarts
            memory:
              componentInputParameter: memory
            micro_batch_tokens:
              componentInputParameter: micro_batch_tokens
            model:
              componentInputParameter: model
            node_selector:
              componentInputParameter: node_selector
            num_nodes:
              componentInputParameter: num_nodes
            orphan_minutes:
              componentInputParameter: orphan_minutes
            parallelism:
              componentInputParameter: parallelism
            pod_patch:
              componentInputParameter: pod_patch
            priority_class:
              componentInputParameter: priority_class
            procs_per_node:
              componentInputParameter: procs_per_node
            pvc_name:
              componentInputParameter: pvc_name
            queue:
              componentInputParameter: queue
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
            teacher:
              componentInputParameter: teacher
            teacher_top_k:
              componentInputParameter: teacher_top_k
            tolerations:
              componentInputParameter: tolerations
            training_runtime:
              componentInputParameter: training_runtime
            trust_remote_code:
              componentInputParameter: trust_remote_code
            tuned_model:
              componentInputParameter: tuned_model
        taskInfo:
          name: evaluate
  inputDefinitions:
    artifacts:
      tuned_model_artifact:
        artifactType:
          schemaTitle: system.Model
          schemaVersion: 0.0.1
        description: 'In place of tuned_model: an artifact of your own step.'
        isOptional: true
    parameters:
      activation_checkpointing:
        defaultValue: auto
        description: 'Run each layer twice in place of keeping its activations: true
          or false. auto: if they would not fit.'
        isOptional: true
        parameterType: STRING
      annotations:
        defaultValue: ''
        description: For the job and its pods. As name=value with commas between,
          or as JSON.
        isOptional: true
        parameterType: STRING
      backend:
        defaultValue: auto
        description: 'What builds the network. auto: torchtune if it can do so exactly.
          nemo, torchtune_recipe and script train in place of our loop; all else then
          runs as under auto. One of: auto, torchtune, transformers, nemo, torchtune_recipe,
          script.'
        isOptional: true
        parameterType: STRING
      compile:
        defaultValue: true
        description: 'On a GPU, use FlexAttention and torch.compile if they pass a
          check at the start: true or false.'
        isOptional: true
        parameterType: BOOLEAN
      cpu:
        defaultValue: ''
        description: CPUs that each pod requests, such as 8 or 500m.
        isOptional: true
        parameterType: STRING
      cpu_offload:
        defaultValue: auto
        description: 'Keep the weights and the optimiser in main memory, under fsdp:
          true or false. auto: if their shards would not fit the GPUs.'
        isOptional: true
        parameterType: STRING
      data:
        description: The output of prepare_dataset.
        parameterType: STRING
      deadline_hours:
        defaultValue: 72.0
        description: End the job after this long. The next run resumes it.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      device_memory:
        defaultValue: auto
        description: 'GB of memory for each process: its GPU''s, or its share of the
          machine''s. auto: as found, which on a cluster is only once the job has
          its GPUs.'
        isOptional: true
        parameterType: STRING
      dtype:
        defaultValue: auto
        description: 'Precision of the computation and the export. auto: bf16 on a
          GPU that has it, fp16 on an older GPU, and fp32 on a CPU. One of: auto,
          bf16, fp16, fp32.'
        isOptional: true
        parameterType: STRING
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
      generate_samples:
        defaultValue: -1.0
        description: 'Held-out rows of which both models answer every assistant turn.
          0: none. auto or -1: all, as far as generate_tokens allows.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      generate_tokens:
        defaultValue: 100000.0
        description: The budget of generate_samples=auto, in tokens of the references.
          A turn counts as at least 32.
        isOptional: true
        parameterType: NUMBER_INTEGER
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
      max_new_tokens:
        defaultValue: auto
        description: 'Most tokens in a generated answer. auto: a quarter more than
          the longest reference, and at least 32, or 256 for grpo.'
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
      micro_batch_tokens:
        defaultValue: auto
        description: 'Most tokens computed at once. Lower it to save memory; results
          stay the same. auto: as many as fit.'
        isOptional: true
        parameterType: STRING
      model:
        description: 'The base model: the output of download_model, or any model location.'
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
      parallelism:
        defaultValue: auto
        description: 'ddp gives every process the whole model, hsdp every node, and
          fsdp shards it over all processes. auto: the first of these that fits. One
          of: auto, ddp, hsdp, fsdp.'
        isOptional: true
        parameterType: STRING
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
      teacher:
        defaultValue: ''
        description: The model that distill learns from, at any model location. It
          needs the same tokenizer as model.
        isOptional: true
        parameterType: STRING
      teacher_top_k:
        defaultValue: 64.0
        description: How many of the teacher's likeliest tokens are stored for each
          learned token. All others count as one.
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
      trust_remote_code:
        defaultValue: false
        description: 'Run the Python code that comes with the model: true or false.'
        isOptional: true
        parameterType: BOOLEAN
      tuned_model:
        defaultValue: ''
        description: The output of train, any model location, or the folder of a LoRA
          adapter.
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    artifacts:
      metrics:
        artifactType:
          schemaTitle: system.Metrics
          schemaVersion: 0.0.1
        description: Loss, perplexity and exact match of both models.
    parameters:
      evaluation:
        description: 'The folder with evaluation.json: the scores, and both models''
          answers.'
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
