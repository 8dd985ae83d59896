# PIPELINE DEFINITION
# Name: train
# Description: Fine-tune a model, stop when the held-out rows show no progress, and export the best step.
# Inputs:
#    activation_checkpointing: str [Default: 'auto']
#    adam_beta1: float [Default: 0.9]
#    adam_beta2: float [Default: 0.999]
#    adam_epsilon: float [Default: 1e-08]
#    annotations: str [Default: '']
#    backend: str [Default: 'auto']
#    batch_size: int [Default: -1.0]
#    beta: str [Default: 'auto']
#    checkpoint_steps: str [Default: 'auto']
#    compile: bool [Default: True]
#    cpu: str [Default: '']
#    cpu_offload: str [Default: 'auto']
#    data: str
#    deadline_hours: float [Default: 72.0]
#    device_memory: str [Default: 'auto']
#    dtype: str [Default: 'auto']
#    env: str [Default: '']
#    epochs: int [Default: 3.0]
#    eval_steps: str [Default: 'auto']
#    export: str [Default: 'both']
#    extra_resources: str [Default: '']
#    fs_group: str [Default: 'auto']
#    generate_samples: int [Default: -1.0]
#    generate_tokens: int [Default: 100000.0]
#    gpu_resource: str [Default: 'nvidia.com/gpu']
#    gpus_per_node: str [Default: 'auto']
#    grader: str [Default: '']
#    grader_seconds: float [Default: 60.0]
#    group_size: int [Default: 8.0]
#    image: str [Default: '']
#    image_pull_secrets: str [Default: '']
#    init_adapter: str [Default: '']
#    job_kind: str [Default: 'auto']
#    labels: str [Default: '']
#    launcher: str [Default: 'torchrun']
#    learning_rate: str [Default: 'auto']
#    lora_alpha: str [Default: 'auto']
#    lora_dropout: float [Default: 0.0]
#    lora_rank: int [Default: 16.0]
#    lora_targets: str [Default: 'all']
#    lr_schedule: str [Default: 'cosine']
#    max_grad_norm: float [Default: 1.0]
#    max_new_tokens: str [Default: 'auto']
#    max_restarts: int [Default: 3.0]
#    max_steps: str [Default: 'auto']
#    max_steps_per_epoch: str [Default: 'auto']
#    memory: str [Default: '']
#    method: str [Default: 'lora']
#    micro_batch_tokens: str [Default: 'auto']
#    min_delta: float [Default: 0.0]
#    mlflow_experiment: str [Default: 'kfp-finetune']
#    mlflow_secret: str [Default: 'kfp-finetune-mlflow']
#    mlflow_uri: str [Default: '']
#    model: str
#    momentum: float [Default: 0.0]
#    node_selector: str [Default: '']
#    num_nodes: int [Default: 1.0]
#    optimizer: str [Default: 'adamw']
#    orphan_minutes: float [Default: 10.0]
#    output: str [Default: '']
#    parallelism: str [Default: 'auto']
#    patience: int [Default: 3.0]
#    pod_patch: str [Default: '']
#    priority_class: str [Default: '']
#    procs_per_node: str [Default: 'auto']
#    pvc_name: str [Default: 'kfp-finetune']
#    queue: str [Default: '']
#    router_aux_loss_coef: str [Default: 'auto']
#    run_id: str [Default: '']
#    run_settings: str [Default: '']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
#    seed: int [Default: 0.0]
#    service_account: str [Default: '']
#    sft_weight: float [Default: 0.0]
#    shm_size: str [Default: '8Gi']
#    stall_minutes: float [Default: 30.0]
#    start_minutes: float [Default: 60.0]
#    stop_metric: str [Default: 'loss']
#    stop_seconds: int [Default: 120.0]
#    teacher: str [Default: '']
#    teacher_top_k: int [Default: 64.0]
#    temperature: float [Default: 1.0]
#    tolerations: str [Default: '']
#    trainer_args: str [Default: '']
#    trainer_image: str [Default: '']
#    trainer_python: str [Default: '']
#    trainer_script: str [Default: '']
#    training_objective: str [Default: 'auto']
#    training_runtime: str [Default: 'kfp-finetune']
#    trust_remote_code: bool [Default: False]
#    warmup_steps: str [Default: 'auto']
#    weight_decay: float [Default: 0.0]
# Outputs:
#    training: str
#    tuned_model: str
#    tuned_model_artifact: system.Model
components:
  comp-train:
    executorLabel: exec-train
    inputDefinitions:
      parameters:
        activation_checkpointing:
          defaultValue: auto
          description: 'Run each layer twice in place of keeping its activations:
            true or false. auto: if they would not fit.'
          isOptional: true
          parameterType: STRING
        adam_beta1:
          defaultValue: 0.9
          description: Memory of AdamW's mean.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        adam_beta2:
          defaultValue: 0.999
          description: Memory of its variance.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        adam_epsilon:
          defaultValue: 1.0e-08
          description: Added to its denominator.
          isOptional: true
          parameterType: NUMBER_DOUBLE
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
        batch_size:
          defaultValue: -1.0
          description: 'Rows per optimiser step, over all processes. auto or -1: 8,
            or one for each GPU if there are more.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        beta:
          defaultValue: auto
          description: 'A higher value keeps the model closer to where it started;
            under orpo, it is the weight of the preference. auto: 2 for simpo, and
            otherwise 0.1.'
          isOptional: true
          parameterType: STRING
        checkpoint_steps:
          defaultValue: auto
          description: 'Optimiser steps between checkpoints; one also follows every
            evaluation. auto: every 10 minutes.'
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
        epochs:
          defaultValue: 3.0
          description: Passes over the training rows.
          isOptional: true
          parameterType: NUMBER_INTEGER
        eval_steps:
          defaultValue: auto
          description: 'Optimiser steps between evaluations. auto: 4 to 20 evaluations
            in the run.'
          isOptional: true
          parameterType: STRING
        export:
          defaultValue: both
          description: 'Write the merged model, the adapter, or all the method has.
            One of: both, merged, adapter.'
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
        grader:
          defaultValue: ''
          description: 'Scores each answer, and is reported as reward, which grpo
            maximises: a built-in metric of one answer, or module:function, called
            with prompt, answer, reference and row.'
          isOptional: true
          parameterType: STRING
        grader_seconds:
          defaultValue: 60.0
          description: Under grpo, the time after which a call of the grader counts
            as failed.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        group_size:
          defaultValue: 8.0
          description: Answers that grpo samples for each prompt.
          isOptional: true
          parameterType: NUMBER_INTEGER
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
        init_adapter:
          defaultValue: ''
          description: 'A PEFT adapter to continue from, at any model location. It
            keeps its shape; under method=full it is merged in first. published: that
            of the name''s current version, if there is one.'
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
        learning_rate:
          defaultValue: auto
          description: 'Peak learning rate. auto: 2e-4 for an adapter and 2e-5 for
            full, or less where the objective needs that.'
          isOptional: true
          parameterType: STRING
        lora_alpha:
          defaultValue: auto
          description: 'The adapter is scaled by lora_alpha / lora_rank. auto: twice
            the rank.'
          isOptional: true
          parameterType: STRING
        lora_dropout:
          defaultValue: 0.0
          description: Dropout on the adapter's input.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        lora_rank:
          defaultValue: 16.0
          description: Rank of the adapter.
          isOptional: true
          parameterType: NUMBER_INTEGER
        lora_targets:
          defaultValue: all
          description: 'Linear layers to adapt: all, or names such as q_proj,v_proj.
            A mixture''s experts are adapted only if named, as in all,experts.'
          isOptional: true
          parameterType: STRING
        lr_schedule:
          defaultValue: cosine
          description: 'How the learning rate falls after its warm-up. One of: cosine,
            linear, constant.'
          isOptional: true
          parameterType: STRING
        max_grad_norm:
          defaultValue: 1.0
          description: 'Gradients are clipped to this norm. 0: never.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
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
        max_steps:
          defaultValue: auto
          description: 'Optimiser steps, over as many epochs as they take. auto: epochs
            decides.'
          isOptional: true
          parameterType: STRING
        max_steps_per_epoch:
          defaultValue: auto
          description: 'Where epochs decides, count an epoch as at most this many
            optimiser steps. auto: as many as its rows need.'
          isOptional: true
          parameterType: STRING
        memory:
          defaultValue: ''
          description: Memory of each pod, such as 64Gi.
          isOptional: true
          parameterType: STRING
        method:
          defaultValue: lora
          description: 'Train a small LoRA or DoRA adapter, the same over 4-bit weights
            (q), or every weight. One of: lora, qlora, dora, qdora, full.'
          isOptional: true
          parameterType: STRING
        micro_batch_tokens:
          defaultValue: auto
          description: 'Most tokens computed at once. Lower it to save memory; results
            stay the same. auto: as many as fit.'
          isOptional: true
          parameterType: STRING
        min_delta:
          defaultValue: 0.0
          description: The gain in stop_metric that counts as progress.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        mlflow_experiment:
          defaultValue: kfp-finetune
          description: The experiment there.
          isOptional: true
          parameterType: STRING
        mlflow_secret:
          defaultValue: kfp-finetune-mlflow
          description: On a cluster, the Secret with MLFLOW_TRACKING_TOKEN, or with
            MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD. It need not exist.
          isOptional: true
          parameterType: STRING
        mlflow_uri:
          defaultValue: ''
          description: 'An MLflow server for the metrics. Empty: MLFLOW_TRACKING_URI.'
          isOptional: true
          parameterType: STRING
        model:
          description: The output of download_model, or any model location.
          parameterType: STRING
        momentum:
          defaultValue: 0.0
          description: Momentum of SGD.
          isOptional: true
          parameterType: NUMBER_DOUBLE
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
        optimizer:
          defaultValue: adamw
          description: 'The update rule. One of: adamw, sgd.'
          isOptional: true
          parameterType: STRING
        orphan_minutes:
          defaultValue: 10.0
          description: A job that no step has followed for so long saves and stops
            by itself.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        output:
          defaultValue: ''
          description: 'A folder to append metrics.jsonl to while training. Empty:
            none.'
          isOptional: true
          parameterType: STRING
        parallelism:
          defaultValue: auto
          description: 'ddp gives every process the whole model, hsdp every node,
            and fsdp shards it over all processes. auto: the first of these that fits.
            One of: auto, ddp, hsdp, fsdp.'
          isOptional: true
          parameterType: STRING
        patience:
          defaultValue: 3.0
          description: 'Stop after this many evaluations without progress. 0: never
            stop early.'
          isOptional: true
          parameterType: NUMBER_INTEGER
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
        router_aux_loss_coef:
          defaultValue: auto
          description: 'Weight of a mixture''s load-balancing loss. auto: that of
            the model''s config if it sets output_router_logits, and otherwise 0.'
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
        seed:
          defaultValue: 0.0
          description: Seed of the row order and the adapter's start.
          isOptional: true
          parameterType: NUMBER_INTEGER
        service_account:
          defaultValue: ''
          description: 'The pods'' ServiceAccount. It needs no rights in Kubernetes.
            Empty: the step''s, without its token, if only its role reaches the store''s
            bucket.'
          isOptional: true
          parameterType: STRING
        sft_weight:
          defaultValue: 0.0
          description: Weight of the supervised loss on the chosen answers, which
            is added to that of a preference objective or of distill.
          isOptional: true
          parameterType: NUMBER_DOUBLE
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
        stop_metric:
          defaultValue: loss
          description: 'What chooses the best checkpoint and counts as progress: loss,
            a metric as in extra_metrics, or reward. Most metrics generate answers
            at every evaluation.'
          isOptional: true
          parameterType: STRING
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
        temperature:
          defaultValue: 1.0
          description: Temperature at which grpo samples them.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        tolerations:
          defaultValue: ''
          description: Kubernetes tolerations, as a JSON or YAML list.
          isOptional: true
          parameterType: STRING
        trainer_args:
          defaultValue: ''
          description: The script's arguments, or key=value overrides of NeMo's or
            torchtune's config, with spaces between.
          isOptional: true
          parameterType: STRING
        trainer_image:
          defaultValue: ''
          description: 'The image of the trainer''s job. All other jobs keep image.
            Empty: image.'
          isOptional: true
          parameterType: STRING
        trainer_python:
          defaultValue: ''
          description: 'The trainer''s Python, such as that of another virtual environment.
            Empty: ours, or on a cluster the image''s python3.'
          isOptional: true
          parameterType: STRING
        trainer_script:
          defaultValue: ''
          description: 'The Python file that trains under backend=script: a path,
            or pvc://claim/train.py.'
          isOptional: true
          parameterType: STRING
        training_objective:
          defaultValue: auto
          description: 'What to learn from: answers (sft), pairs of a chosen and a
            rejected answer (dpo, ipo, orpo, simpo), thumbs up and down (kto), a teacher
            (distill) or a grader (grpo). auto: dpo for rows that have only a pair,
            and otherwise sft. One of: auto, sft, dpo, ipo, orpo, simpo, kto, distill,
            grpo.'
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
        warmup_steps:
          defaultValue: auto
          description: 'Steps in which the rate rises. auto: 5 percent of all.'
          isOptional: true
          parameterType: STRING
        weight_decay:
          defaultValue: 0.0
          description: Decay of the trained matrices; not of norms and biases.
          isOptional: true
          parameterType: NUMBER_DOUBLE
    outputDefinitions:
      artifacts:
        tuned_model_artifact:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: A reference to the same. Its metadata has the location.
      parameters:
        training:
          description: The folder with model/, adapter/, metrics.jsonl and training.json.
          parameterType: STRING
        tuned_model:
          description: 'The merged model, or the adapter under export=adapter. Empty
            if no

            checkpoint beat the base model.'
          parameterType: STRING
deploymentSpec:
  executors:
    exec-train:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - train
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import train

          '
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: train
root:
  dag:
    outputs:
      artifacts:
        tuned_model_artifact:
          artifactSelectors:
          - outputArtifactKey: tuned_model_artifact
            producerSubtask: train
      parameters:
        training:
          valueFromParameter:
            outputParameterKey: training
            producerSubtask: train
        tuned_model:
          valueFromParameter:
            outputParameterKey: tuned_model
            producerSubtask: train
    tasks:
      train:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-train
        inputs:
          parameters:
            activation_checkpointing:
              componentInputParameter: activation_checkpointing
            adam_beta1:
              componentInputParameter: adam_beta1
            adam_beta2:
              componentInputParameter: adam_beta2
            adam_epsilon:
              componentInputParameter: adam_epsilon
            annotations:
              componentInputParameter: annotations
            backend:
              componentInputParameter: backend
            batch_size:
              componentInputParameter: batch_size
            beta:
              componentInputParameter: beta
            checkpoint_steps:
              componentInputParameter: checkpoint_steps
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
            epochs:
              componentInputParameter: epochs
            eval_steps:
              componentInputParameter: eval_steps
            export:
              componentInputParameter: export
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
            grader:
              componentInputParameter: grader
            grader_seconds:
              componentInputParameter: grader_seconds
            group_size:
              componentInputParameter: group_size
            image:
              componentInputParameter: image
            image_pull_secrets:
              componentInputParameter: image_pull_secrets
            init_adapter:
              componentInputParameter: init_adapter
            job_kind:
              componentInputParameter: job_kind
            labels:
              componentInputParameter: labels
            launcher:
              componentInputParameter: launcher
            learning_rate:
              componentInputParameter: learning_rate
            lora_alpha:
              componentInputParameter: lora_alpha
            lora_dropout:
              componentInputParameter: lora_dropout
            lora_rank:
              componentInputParameter: lora_rank
            lora_targets:
              componentInputParameter: lora_targets
            lr_schedule:
              componentInputParameter: lr_schedule
            max_grad_norm:
              componentInputParameter: max_grad_norm
            max_new_tokens:
              componentInputParameter: max_new_tokens
            max_restarts:
              componentInputParameter: max_restarts
            max_steps:
              componentInputParameter: max_steps
            max_steps_per_epoch:
              componentInputParameter: max_steps_per_epoch
            memory:
              componentInputParameter: memory
            method:
              componentInputParameter: method
            micro_batch_tokens:
              componentInputParameter: micro_batch_tokens
            min_delta:
              componentInputParameter: min_delta
            mlflow_experiment:
              componentInputParameter: mlflow_experiment
            mlflow_secret:
              componentInputParameter: mlflow_secret
            mlflow_uri:
              componentInputParameter: mlflow_uri
            model:
              componentInputParameter: model
            momentum:
              componentInputParameter: momentum
            node_selector:
              componentInputParameter: node_selector
            num_nodes:
              componentInputParameter: num_nodes
            optimizer:
              componentInputParameter: optimizer
            orphan_minutes:
              componentInputParameter: orphan_minutes
            output:
              componentInputParameter: output
            parallelism:
              componentInputParameter: parallelism
            patience:
              componentInputParameter: patience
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
            router_aux_loss_coef:
              componentInputParameter: router_aux_loss_coef
            run_id:
              componentInputParameter: run_id
            run_settings:
              componentInputParameter: run_settings
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            seed:
              componentInputParameter: seed
            service_account:
              componentInputParameter: service_account
            sft_weight:
              componentInputParameter: sft_weight
            shm_size:
              componentInputParameter: shm_size
            stall_minutes:
              componentInputParameter: stall_minutes
            start_minutes:
              componentInputParameter: start_minutes
            stop_metric:
              componentInputParameter: stop_metric
            stop_seconds:
              componentInputParameter: stop_seconds
            teacher:
              componentInputParameter: teacher
            teacher_top_k:
              componentInputParameter: teacher_top_k
            temperature:
              componentInputParameter: temperature
            tolerations:
              componentInputParameter: tolerations
            trainer_args:
              componentInputParameter: trainer_args
            trainer_image:
              componentInputParameter: trainer_image
            trainer_python:
              componentInputParameter: trainer_python
            trainer_script:
              componentInputParameter: trainer_script
            training_objective:
              componentInputParameter: training_objective
            training_runtime:
              componentInputParameter: training_runtime
            trust_remote_code:
              componentInputParameter: trust_remote_code
            warmup_steps:
              componentInputParameter: warmup_steps
            weight_decay:
              componentInputParameter: weight_decay
        taskInfo:
          name: train
  inputDefinitions:
    parameters:
      activation_checkpointing:
        defaultValue: auto
        description: 'Run each layer twice in place of keeping its activations: true
          or false. auto: if they would not fit.'
        isOptional: true
        parameterType: STRING
      adam_beta1:
        defaultValue: 0.9
        description: Memory of AdamW's mean.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      adam_beta2:
        defaultValue: 0.999
        description: Memory of its variance.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      adam_epsilon:
        defaultValue: 1.0e-08
        description: Added to its denominator.
        isOptional: true
        parameterType: NUMBER_DOUBLE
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
      batch_size:
        defaultValue: -1.0
        description: 'Rows per optimiser step, over all processes. auto or -1: 8,
          or one for each GPU if there are more.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      beta:
        defaultValue: auto
        description: 'A higher value keeps the model closer to where it started; under
          orpo, it is the weight of the preference. auto: 2 for simpo, and otherwise
          0.1.'
        isOptional: true
        parameterType: STRING
      checkpoint_steps:
        defaultValue: auto
        description: 'Optimiser steps between checkpoints; one also follows every
          evaluation. auto: every 10 minutes.'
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
      epochs:
        defaultValue: 3.0
        description: Passes over the training rows.
        isOptional: true
        parameterType: NUMBER_INTEGER
      eval_steps:
        defaultValue: auto
        description: 'Optimiser steps between evaluations. auto: 4 to 20 evaluations
          in the run.'
        isOptional: true
        parameterType: STRING
      export:
        defaultValue: both
        description: 'Write the merged model, the adapter, or all the method has.
          One of: both, merged, adapter.'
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
      grader:
        defaultValue: ''
        description: 'Scores each answer, and is reported as reward, which grpo maximises:
          a built-in metric of one answer, or module:function, called with prompt,
          answer, reference and row.'
        isOptional: true
        parameterType: STRING
      grader_seconds:
        defaultValue: 60.0
        description: Under grpo, the time after which a call of the grader counts
          as failed.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      group_size:
        defaultValue: 8.0
        description: Answers that grpo samples for each prompt.
        isOptional: true
        parameterType: NUMBER_INTEGER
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
      init_adapter:
        defaultValue: ''
        description: 'A PEFT adapter to continue from, at any model location. It keeps
          its shape; under method=full it is merged in first. published: that of the
          name''s current version, if there is one.'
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
      learning_rate:
        defaultValue: auto
        description: 'Peak learning rate. auto: 2e-4 for an adapter and 2e-5 for full,
          or less where the objective needs that.'
        isOptional: true
        parameterType: STRING
      lora_alpha:
        defaultValue: auto
        description: 'The adapter is scaled by lora_alpha / lora_rank. auto: twice
          the rank.'
        isOptional: true
        parameterType: STRING
      lora_dropout:
        defaultValue: 0.0
        description: Dropout on the adapter's input.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      lora_rank:
        defaultValue: 16.0
        description: Rank of the adapter.
        isOptional: true
        parameterType: NUMBER_INTEGER
      lora_targets:
        defaultValue: all
        description: 'Linear layers to adapt: all, or names such as q_proj,v_proj.
          A mixture''s experts are adapted only if named, as in all,experts.'
        isOptional: true
        parameterType: STRING
      lr_schedule:
        defaultValue: cosine
        description: 'How the learning rate falls after its warm-up. One of: cosine,
          linear, constant.'
        isOptional: true
        parameterType: STRING
      max_grad_norm:
        defaultValue: 1.0
        description: 'Gradients are clipped to this norm. 0: never.'
        isOptional: true
        parameterType: NUMBER_DOUBLE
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
      max_steps:
        defaultValue: auto
        description: 'Optimiser steps, over as many epochs as they take. auto: epochs
          decides.'
        isOptional: true
        parameterType: STRING
      max_steps_per_epoch:
        defaultValue: auto
        description: 'Where epochs decides, count an epoch as at most this many optimiser
          steps. auto: as many as its rows need.'
        isOptional: true
        parameterType: STRING
      memory:
        defaultValue: ''
        description: Memory of each pod, such as 64Gi.
        isOptional: true
        parameterType: STRING
      method:
        defaultValue: lora
        description: 'Train a small LoRA or DoRA adapter, the same over 4-bit weights
          (q), or every weight. One of: lora, qlora, dora, qdora, full.'
        isOptional: true
        parameterType: STRING
      micro_batch_tokens:
        defaultValue: auto
        description: 'Most tokens computed at once. Lower it to save memory; results
          stay the same. auto: as many as fit.'
        isOptional: true
        parameterType: STRING
      min_delta:
        defaultValue: 0.0
        description: The gain in stop_metric that counts as progress.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      mlflow_experiment:
        defaultValue: kfp-finetune
        description: The experiment there.
        isOptional: true
        parameterType: STRING
      mlflow_secret:
        defaultValue: kfp-finetune-mlflow
        description: On a cluster, the Secret with MLFLOW_TRACKING_TOKEN, or with
          MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD. It need not exist.
        isOptional: true
        parameterType: STRING
      mlflow_uri:
        defaultValue: ''
        description: 'An MLflow server for the metrics. Empty: MLFLOW_TRACKING_URI.'
        isOptional: true
        parameterType: STRING
      model:
        description: The output of download_model, or any model location.
        parameterType: STRING
      momentum:
        defaultValue: 0.0
        description: Momentum of SGD.
        isOptional: true
        parameterType: NUMBER_DOUBLE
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
      optimizer:
        defaultValue: adamw
        description: 'The update rule. One of: adamw, sgd.'
        isOptional: true
        parameterType: STRING
      orphan_minutes:
        defaultValue: 10.0
        description: A job that no step has followed for so long saves and stops by
          itself.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      output:
        defaultValue: ''
        description: 'A folder to append metrics.jsonl to while training. Empty: none.'
        isOptional: true
        parameterType: STRING
      parallelism:
        defaultValue: auto
        description: 'ddp gives every process the whole model, hsdp every node, and
          fsdp shards it over all processes. auto: the first of these that fits. One
          of: auto, ddp, hsdp, fsdp.'
        isOptional: true
        parameterType: STRING
      patience:
        defaultValue: 3.0
        description: 'Stop after this many evaluations without progress. 0: never
          stop early.'
        isOptional: true
        parameterType: NUMBER_INTEGER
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
      router_aux_loss_coef:
        defaultValue: auto
        description: 'Weight of a mixture''s load-balancing loss. auto: that of the
          model''s config if it sets output_router_logits, and otherwise 0.'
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
      seed:
        defaultValue: 0.0
        description: Seed of the row order and the adapter's start.
        isOptional: true
        parameterType: NUMBER_INTEGER
      service_account:
        defaultValue: ''
        description: 'The pods'' ServiceAccount. It needs no rights in Kubernetes.
          Empty: the step''s, without its token, if only its role reaches the store''s
          bucket.'
        isOptional: true
        parameterType: STRING
      sft_weight:
        defaultValue: 0.0
        description: Weight of the supervised loss on the chosen answers, which is
          added to that of a preference objective or of distill.
        isOptional: true
        parameterType: NUMBER_DOUBLE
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
      stop_metric:
        defaultValue: loss
        description: 'What chooses the best checkpoint and counts as progress: loss,
          a metric as in extra_metrics, or reward. Most metrics generate answers at
          every evaluation.'
        isOptional: true
        parameterType: STRING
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
      temperature:
        defaultValue: 1.0
        description: Temperature at which grpo samples them.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      tolerations:
        defaultValue: ''
        description: Kubernetes tolerations, as a JSON or YAML list.
        isOptional: true
        parameterType: STRING
      trainer_args:
        defaultValue: ''
        description: The script's arguments, or key=value overrides of NeMo's or torchtune's
          config, with spaces between.
        isOptional: true
        parameterType: STRING
      trainer_image:
        defaultValue: ''
        description: 'The image of the trainer''s job. All other jobs keep image.
          Empty: image.'
        isOptional: true
        parameterType: STRING
      trainer_python:
        defaultValue: ''
        description: 'The trainer''s Python, such as that of another virtual environment.
          Empty: ours, or on a cluster the image''s python3.'
        isOptional: true
        parameterType: STRING
      trainer_script:
        defaultValue: ''
        description: 'The Python file that trains under backend=script: a path, or
          pvc://claim/train.py.'
        isOptional: true
        parameterType: STRING
      training_objective:
        defaultValue: auto
        description: 'What to learn from: answers (sft), pairs of a chosen and a rejected
          answer (dpo, ipo, orpo, simpo), thumbs up and down (kto), a teacher (distill)
          or a grader (grpo). auto: dpo for rows that have only a pair, and otherwise
          sft. One of: auto, sft, dpo, ipo, orpo, simpo, kto, distill, grpo.'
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
      warmup_steps:
        defaultValue: auto
        description: 'Steps in which the rate rises. auto: 5 percent of all.'
        isOptional: true
        parameterType: STRING
      weight_decay:
        defaultValue: 0.0
        description: Decay of the trained matrices; not of norms and biases.
        isOptional: true
        parameterType: NUMBER_DOUBLE
  outputDefinitions:
    artifacts:
      tuned_model_artifact:
        artifactType:
          schemaTitle: system.Model
          schemaVersion: 0.0.1
        description: A reference to the same. Its metadata has the location.
    parameters:
      training:
        description: The folder with model/, adapter/, metrics.jsonl and training.json.
        parameterType: STRING
      tuned_model:
        description: 'The merged model, or the adapter under export=adapter. Empty
          if no

          checkpoint beat the base model.'
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
